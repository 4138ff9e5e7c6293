//! Who holds each KV page, and which pages hold which prefixes.

use std::collections::{BTreeMap, HashMap};

use aloft_types::TokenId;
use aloft_types::model::PageId;

/// Names a full page's contents: its tokens and all the tokens before them. The hash is
/// cryptographic because a collision would hand one client another's context.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Prefix(blake3::Hash);

impl Prefix {
    /// What comes before a sequence's first page. It keeps each scope's pages apart.
    pub fn root(cache_scope: &str) -> Self {
        Self(blake3::hash(cache_scope.as_bytes()))
    }

    pub fn followed_by(&self, tokens: &[TokenId]) -> Self {
        Self(blake3::keyed_hash(self.0.as_bytes(), bytemuck::cast_slice(tokens)))
    }
}

/// A prefix, and which of its pages: that of one table, or a part of its state.
pub type Name = (Prefix, usize);

/// A page is *held* by sequences, *idle* with a prefix that may be wanted again, or *blank*.
pub struct Pages {
    capacity: usize,
    /// Grows on demand: a page that was never used takes no memory, here or in the model.
    pages: Vec<Page>,
    blank: Vec<PageId>,
    /// By when they were released, so the first is the one to evict.
    idle: BTreeMap<u64, PageId>,
    by_name: HashMap<Name, PageId>,
    releases: u64,
}

#[derive(Default)]
struct Page {
    holders: usize,
    name: Option<Name>,
    released_at: u64,
}

impl Pages {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            pages: Vec::new(),
            blank: Vec::new(),
            idle: BTreeMap::new(),
            by_name: HashMap::new(),
            releases: 0,
        }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// No page past the new end may be held.
    pub fn resize(&mut self, capacity: usize) {
        for id in capacity..self.pages.len() {
            self.unpublish(id as PageId);
        }
        self.pages.truncate(capacity);
        self.blank.retain(|&id| (id as usize) < capacity);
        self.idle.retain(|_, id| (*id as usize) < capacity);
        self.capacity = capacity;
    }

    /// Pages that no sequence holds.
    pub fn available(&self) -> usize {
        self.capacity - self.pages.len() + self.blank.len() + self.idle.len()
    }

    /// Pages for the caller alone to write. It takes none unless there are enough.
    pub fn allocate_all(&mut self, count: usize) -> Option<Vec<PageId>> {
        (count <= self.available()).then(|| std::iter::from_fn(|| self.allocate()).take(count).collect())
    }

    pub fn find(&self, name: &Name) -> Option<PageId> {
        self.by_name.get(name).copied()
    }

    pub fn is_held(&self, id: PageId) -> bool {
        self.pages[id as usize].holders > 0
    }

    /// Whether its holder may write to it.
    pub fn is_private(&self, id: PageId) -> bool {
        matches!(self.pages[id as usize], Page { holders: 1, name: None, .. })
    }

    /// Takes a page from [`Self::find`], to read.
    pub fn share(&mut self, id: PageId) {
        let page = &mut self.pages[id as usize];
        if page.holders == 0 {
            self.idle.remove(&page.released_at);
        }
        page.holders += 1;
    }

    /// Offers a full page to later sequences, unless another page already has its name.
    pub fn publish(&mut self, id: PageId, name: Name) {
        if *self.by_name.entry(name).or_insert(id) == id {
            self.pages[id as usize].name = Some(name);
        }
    }

    pub fn unpublish(&mut self, id: PageId) {
        if let Some(name) = self.pages[id as usize].name.take() {
            self.by_name.remove(&name);
        }
    }

    pub fn release(&mut self, id: PageId) {
        let page = &mut self.pages[id as usize];
        page.holders -= 1;
        match (page.holders, page.name) {
            (0, None) => self.blank.push(id),
            (0, Some(_)) => {
                self.releases += 1;
                page.released_at = self.releases;
                self.idle.insert(self.releases, id);
            }
            _ => {}
        }
    }

    /// Makes an idle page blank, so that it is used before any other is evicted.
    pub fn discard(&mut self, name: &Name) {
        if let Some(id) = self.find(name).filter(|&id| !self.is_held(id)) {
            self.idle.remove(&self.pages[id as usize].released_at);
            self.unpublish(id);
            self.blank.push(id);
        }
    }

    fn allocate(&mut self) -> Option<PageId> {
        let id = self.blank.pop().or_else(|| self.grow()).or_else(|| self.evict())?;
        self.pages[id as usize].holders = 1;
        Some(id)
    }

    fn grow(&mut self) -> Option<PageId> {
        let id = self.pages.len();
        (id < self.capacity).then(|| {
            self.pages.push(Page::default());
            id as PageId
        })
    }

    fn evict(&mut self) -> Option<PageId> {
        let (_, id) = self.idle.pop_first()?;
        self.unpublish(id);
        Some(id)
    }
}
