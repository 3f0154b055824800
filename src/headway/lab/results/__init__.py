"""What a finished study says: standings, a verdict, tables, plots and the report."""
