"""Tables, figures and pages, as a view of the results."""
