"""Small parts that the service and the front ends share. They depend on neither."""
