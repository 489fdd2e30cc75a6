"""What a back end is, and the helpers that back ends share."""
