"""How a data set fills a shape: the parts that any family uses."""
