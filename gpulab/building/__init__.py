"""Networks written as blocks of text, one layer a line, with their input sizes inferred."""
