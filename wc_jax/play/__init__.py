"""Play in a browser: seats that people or bots control, and the server of the page."""
