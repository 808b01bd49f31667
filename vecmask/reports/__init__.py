"""What is made of saved runs: the report that compares them, and a policy's export."""
