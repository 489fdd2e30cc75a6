"""All input: taxonomy files, class lists, feature tables and labels."""
