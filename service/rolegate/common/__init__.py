"""Small parts that the service and the front ends share. They import nothing else of rolegate."""
