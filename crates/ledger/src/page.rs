//! Pagination.

use crate::sql::{Sql, sql};

/// Part of a list that is in the order of its ids.
#[derive(Debug, Clone)]
pub struct Page {
    pub after: Option<String>,
    pub limit: usize,
    pub is_ascending: bool,
}

impl Page {
    /// Ends a query that has a `WHERE`. It asks for one row more, which tells whether there are more.
    pub(crate) fn of<'a>(&'a self, mut query: Sql<'a>) -> Sql<'a> {
        let (beyond, order) = if self.is_ascending { (">", "ASC") } else { ("<", "DESC") };
        if let Some(after) = &self.after {
            query = query.and(sql!(format!(" AND id {beyond} ?"), after));
        }
        query.and(sql!(format!(" ORDER BY id {order} LIMIT ?"), self.limit + 1))
    }
}
