mod overlap;
