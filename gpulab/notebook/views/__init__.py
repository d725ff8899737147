"""Plain data as HTML and figures."""
