mod admission;
mod batches;
mod faults;
mod placement;
mod scaling;
mod servers;
mod world;
