"""A process that runs a JSON list of commands, with every weight sharded, however small."""

import json
import os
import resource
import sys

from wc_jax.cli import experiment
from wc_jax.cli.experiment import script
from wc_jax.cli.main import main
from wc_jax.parallel import mesh

if __name__ == "__main__":
    mesh._MIN_SHARDED_SIZE = 1
    if limit := os.environ.get("FILE_SIZE_LIMIT"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(limit), int(limit)))
    for name, *arguments in json.loads(sys.argv[1]):
        if isinstance(name, int):
            sys.argv = ["stage", *arguments]
            experiment.main(script(name)["train"], stage=name, description=None)
        else:
            main([name, *arguments])
