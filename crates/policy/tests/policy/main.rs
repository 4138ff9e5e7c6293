mod admission;
mod faults;
mod placement;
mod scaling;
mod servers;
mod world;
