"""All that the paper's generator lacks. It reaches the generator through one optional `hook.Hook`."""
