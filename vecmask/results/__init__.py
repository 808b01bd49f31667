"""From finished runs to answers: statistics, reports and exported policies."""
