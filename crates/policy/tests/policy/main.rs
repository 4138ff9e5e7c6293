mod admission;
mod faults;
mod placement;
mod scaling;
mod world;
