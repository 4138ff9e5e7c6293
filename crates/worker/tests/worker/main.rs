mod masks;
mod overlap;
mod speculation;
mod watchdog;
