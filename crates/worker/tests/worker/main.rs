mod overlap;
mod watchdog;
