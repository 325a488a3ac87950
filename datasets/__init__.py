"""Reading labelled tables, encoding them without fitting, and dealing their rows to banks."""
