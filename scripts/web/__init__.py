"""`deixis serve`: the web app and its HTTP API."""
