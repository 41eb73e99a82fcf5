"""What every entry point does first and last."""

import contextlib
import errno
import gc
import os
import shutil
import sys
from collections.abc import Callable, Iterator

import cyclopts

from wc_jax.errors import InputError, Preempted
from wc_jax.system.machine import allow_more_open_files, reuse_freed_memory


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    """Ends the process with one line on bad input. Anything else is a bug, and keeps its traceback."""
    try:
        yield
    except InputError as error:
        sys.exit(f"error: {' '.join(str(error).split())}")
    except Preempted as stop:
        print(stop, file=sys.stderr)
        sys.exit(143)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        path = getattr(error, "filename", None)
        if os.strerror(errno.ENOSPC) in str(error):  # Libraries in C++ raise other errors than OSError.
            sys.exit(f"error: {path or 'the output'}: the disk is full; free some space, and run again")
        if not (isinstance(error, OSError) and path):
            raise
        sys.exit(f"error: {path}: {error.strerror}; check the path, its permissions and the free space")


def start_quickly() -> None:
    """Sets a command's process up, and has it keep compiled programs between runs."""
    gc.set_threshold(50_000)  # Importing and tracing make many objects that last, and each collection visits them.
    reuse_freed_memory()
    allow_more_open_files()
    if not shutil.which("nvidia-smi"):  # The GPU compiler of a rehearsal would report that CUDA is missing.
        os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
    from wc_jax.parallel.compiler import keep_programs
    from wc_jax.parallel.devices import use_most_of_gpus

    use_most_of_gpus()
    keep_programs()


def new_app(name: str, text: str | None) -> cyclopts.App:
    """Returns a command line without commands, whose help begins with `text`."""
    no_negatives = cyclopts.Parameter(negative=())
    return cyclopts.App(name, help=text, help_format="plaintext", version_flags=[], default_parameter=no_negatives)


def run(app: cyclopts.App, argv: list[str] | None = None, *, without_jax: tuple[Callable, ...] = ()) -> None:
    """Runs the command in `argv`, which by default is the process's own. A mistake is reported in one line."""
    tokens = sys.argv[1:] if argv is None else argv
    with one_line_errors():
        try:
            command, arguments, _ = app.parse_args(tokens, print_error=False, exit_on_error=False)
        except cyclopts.CycloptsError as error:
            help_command = " ".join([*app.name, *(error.command_chain or ()), "--help"])
            print(f"error: {' '.join(str(error).split())} See `{help_command}`.", file=sys.stderr)
            sys.exit(2)
        if not command.__module__.startswith("cyclopts") and command not in without_jax:
            start_quickly()
        command(*arguments.args, **arguments.kwargs)


def run_script(main: Callable, text: str | None) -> None:
    """Runs a script's `main` function, whose parameters are its options. Its help begins with `text`."""
    app = new_app(f"python {sys.argv[0]}", text)
    app.default(main)
    run(app)
