"""`meshdog doctor`: checks that find problems with the nodes before a job starts."""
