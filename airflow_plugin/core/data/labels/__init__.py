"""Labels that lie in files of their own: tables, boxes and masks."""
