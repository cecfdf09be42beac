"""--test-classes: the model of --classes, tested on other classes and compared with theirs."""
