//! A model's `sampling` table.

use aloft_types::SamplingDefaults;

use crate::Problem;
use crate::sections::SAMPLING;
use crate::table::Table;
use crate::values::number;

pub fn sampling(model: &Table<'_>) -> Result<SamplingDefaults, Problem> {
    let example = |problem: Problem| problem.hint("write it like: sampling = { temperature = 0.6, top_p = 0.95 }");
    let table = model.table("sampling", "").map_err(example)?;
    SAMPLING.check(&table)?;
    let mut defaults = SamplingDefaults::default();
    for key in SamplingDefaults::KEYS {
        table.get(key, |value| {
            defaults.set(key, number(value)).map_err(|problem| Problem::new(problem).but_was(value))
        })?;
    }
    Ok(defaults)
}
