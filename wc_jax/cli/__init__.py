"""Entry points. They only wire the library together."""
