mod masks;
mod overlap;
mod watchdog;
