"""Score predictions against labels, analyse the errors and write the report."""
