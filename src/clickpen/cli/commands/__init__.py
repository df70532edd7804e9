"""Each command's options and help. It imports its work when it is called, so help is quick."""
