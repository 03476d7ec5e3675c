"""Running a model of any format behind one interface, `Runtime`: named arrays in, named arrays out."""
