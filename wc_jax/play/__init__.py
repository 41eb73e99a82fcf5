"""Play in a browser: seats that people or scripts control, and the server of the page."""
