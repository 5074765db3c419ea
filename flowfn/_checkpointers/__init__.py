"""Where runs are kept: the savers that users name, and what is done to one as a whole."""
