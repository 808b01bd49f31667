"""`--vec-env ray`, and the connection to Ray that `--executor ray` shares."""
