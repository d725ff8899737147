"""What views are made of: the theme, pictures and figures."""
