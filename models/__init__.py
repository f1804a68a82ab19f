"""A catalogue of published models, fetched from their makers and checked by hash."""
