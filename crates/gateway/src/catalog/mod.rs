//! From a name that a client asks for to the backend that answers for it.

mod current;
mod names;
mod splits;

pub use current::{CurrentCatalog, still_loading};
pub use names::{Catalog, ResolvedRegistry};
pub use splits::is_fault;
