"""Ways to run a list of trials. Each returns when all of them are done."""
