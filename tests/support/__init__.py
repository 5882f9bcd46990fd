"""What the tests share: real server processes, databases and policy folders."""
