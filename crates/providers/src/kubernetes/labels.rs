//! What marks a pod as one of aloft's.

pub const DEPLOYMENT_LABEL: &str = "aloft/deployment";
pub const POOL_LABEL: &str = "aloft/pool";
pub const MACHINE_ANNOTATION: &str = "aloft/machine";
