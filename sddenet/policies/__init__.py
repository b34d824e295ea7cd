"""Networks, their scaling, and the policies and controllers that are made of them."""
