"""The samples and diagnoses that a run stores."""
