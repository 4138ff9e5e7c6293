//! From the tensors in a file to one for each matrix, with a row for each output.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use aloft_types::arithmetic::Encoding;

use super::entry::Entry;
use super::kind::Kind;
use super::names;
use super::quantized::Quantized;
use super::scheme::Scheme;

/// Each expert has three matrices, which may each have a bias or scales.
const MAX_EXPERT_TENSORS: usize = 9 << 15;
const MAX_NAME_BYTES: usize = 256;

/// What a model's config says of how its tensors are stored.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Storage {
    pub scheme: Option<Scheme>,
    /// For queries and keys: the rows of a head, and how many of those hold each rotated pair side by side.
    pub paired_rows: Option<(usize, usize)>,
    /// It tells which way round stacked experts are.
    pub hidden: usize,
    pub fused: Vec<Fused>,
    /// Gates and what they gate alternate, where they are one matrix.
    pub interleaves_gates: bool,
    /// Norms' weights are stored with 1 added, but for those of linear attention.
    pub adds_one_to_norms: bool,
    /// In place of linear attention's `A_log`, it has `-exp(A_log)`.
    pub has_plain_decays: bool,
    pub is_tied: bool,
    /// The beginnings of names that are expected and not read. `None` where any tensor may be left unread.
    pub unread: Option<Vec<String>>,
}

/// Matrices that a file may keep as one, in which a run of each one's rows follows in turn, once or more.
#[derive(Debug, Clone, PartialEq)]
pub struct Fused {
    /// These are parts of tensors' names.
    pub name: String,
    pub parts: Vec<(String, usize)>,
}

/// What a file has made of each number.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Change {
    PlusOne,
    NegatedExp,
}

#[derive(Debug, Clone)]
pub struct View {
    pub shape: Vec<usize>,
    pub form: Form,
    pub order: RowOrder,
    pub change: Option<Change>,
}

#[derive(Debug, Clone)]
pub enum Form {
    Rows(Entry),
    Columns(Entry),
    Quantized(Arc<Quantized>),
}

#[derive(Debug, Clone, Copy)]
pub enum RowOrder {
    /// `run` rows out of every `period`.
    Runs {
        first: usize,
        run: usize,
        period: usize,
    },
    Paired {
        head: usize,
        rotated: usize,
    },
}

impl RowOrder {
    /// The stored row that is this row of the view.
    pub fn stored(self, row: usize) -> usize {
        match self {
            Self::Runs { first, run, period } => first + row / run * period + row % run,
            Self::Paired { head, rotated } if row % head >= rotated => row,
            Self::Paired { head, rotated } => {
                row / head * head + row % head % (rotated / 2) * 2 + row % head / (rotated / 2)
            }
        }
    }
}

impl View {
    fn new(shape: Vec<usize>, form: Form) -> Self {
        Self { shape, form, order: RowOrder::Runs { first: 0, run: 1, period: 1 }, change: None }
    }

    pub fn entry(&self) -> &Entry {
        match &self.form {
            Form::Rows(entry) | Form::Columns(entry) => entry,
            Form::Quantized(quantized) => &quantized.codes,
        }
    }

    /// `None` for one that is quantized over several tensors, or cannot be read.
    pub fn kind(&self) -> Option<Kind> {
        self.entry().kind.as_ref().ok().copied()
    }

    pub fn unreadable_kind(&self) -> Option<&str> {
        self.entry().kind.as_ref().err().filter(|_| !matches!(self.form, Form::Quantized(_))).map(String::as_str)
    }

    pub fn encoding(&self) -> Encoding {
        match &self.form {
            Form::Quantized(quantized) => quantized.encoding(),
            _ => self.kind().map_or(Encoding::F32, Kind::encoding),
        }
    }

    /// Whether its levels go into `encoding` as they are.
    pub fn has_levels_of(&self, encoding: Encoding) -> bool {
        match &self.form {
            Form::Quantized(quantized) => quantized.exact_encoding() == Some(encoding),
            _ => self.kind().is_some_and(|kind| kind.has_levels_of(encoding)),
        }
    }
}

pub fn of(entries: Vec<(String, Entry)>, storage: &Storage) -> Result<HashMap<String, View>, String> {
    let (mut entries, stacked) = unstack_experts(entries)?;
    let mut views = HashMap::new();
    if let Some(scheme) = &storage.scheme {
        for (name, quantized) in Quantized::take_all(&mut entries, scheme)? {
            views.insert(name, View::new(vec![quantized.rows, quantized.inputs], Form::Quantized(quantized.into())));
        }
    }
    // Some checkpoints stack experts with a row for each input. One of an expert's matrices may be square, but not both.
    let is_stacked = |entry: &Entry| {
        entry.shape.len() == 2
            && entry.kind.as_ref().is_ok_and(|kind| kind.group().0 == 1)
            && stacked.contains(&entry.name)
    };
    let is_turned = |(name, entry): (&String, &Entry)| {
        is_stacked(entry) && entry.shape[usize::from(!name.contains(".down_proj."))] != storage.hidden
    };
    let are_transposed = entries.iter().any(is_turned);
    for (name, entry) in entries {
        let view = match are_transposed && is_stacked(&entry) {
            true => View::new(vec![entry.shape[1], entry.shape[0]], Form::Columns(entry)),
            false => View::new(entry.shape.clone(), Form::Rows(entry)),
        };
        views.insert(name, view);
    }
    for (name, view) in &mut views {
        if storage.adds_one_to_norms && name.ends_with("norm.weight") && !name.contains(".linear_attn.") {
            view.change = Some(Change::PlusOne);
        } else if storage.has_plain_decays && name.ends_with(".A_log") {
            view.change = Some(Change::NegatedExp);
        }
        match view.shape[..] {
            [channels, 1, taps] if name.contains(".conv1d.") => view.shape = vec![channels, taps],
            [inputs] if name.ends_with(".shared_expert_gate.weight") => view.shape = vec![1, inputs],
            _ => {}
        }
        if let Some((head, rotated)) = storage.paired_rows
            && [".q_proj.", ".k_proj."].iter().any(|part| name.contains(part))
            && view.shape[0].is_multiple_of(head)
        {
            view.order = RowOrder::Paired { head, rotated };
        }
    }
    split(&mut views, ".gate_up_proj.", |rows| {
        let run = if storage.interleaves_gates { 1 } else { (rows / 2).max(1) };
        vec![(".gate_proj.".into(), run), (".up_proj.".into(), run)]
    });
    for Fused { name, parts } in &storage.fused {
        split(&mut views, name, |_| parts.clone());
    }
    Ok(views)
}

type Stacked = HashSet<Arc<str>>;

/// Gives each expert tensors of its own. It also returns the names in their files of those that held several.
fn unstack_experts(entries: Vec<(String, Entry)>) -> Result<(HashMap<String, Entry>, Stacked), String> {
    let (mut all, mut stacked, mut expert_tensors) = (HashMap::new(), Stacked::new(), 0usize);
    for (name, entry) in entries {
        if name.len() > MAX_NAME_BYTES {
            return Err(format!("its header is damaged: a tensor's name is over {MAX_NAME_BYTES} bytes long"));
        }
        let name = names::plain(&name);
        let parts = name.split_once(".experts.").and_then(|(layer, rest)| Some((layer, rest.split_once("_proj")?)));
        let Some((layer, (matrix, suffix))) =
            parts.filter(|(_, (matrix, _))| !matrix.contains('.') && entry.shape.len() > 1)
        else {
            all.insert(name, entry);
            continue;
        };
        expert_tensors = expert_tensors.saturating_add(entry.shape[0]);
        if expert_tensors > MAX_EXPERT_TENSORS {
            return Err(format!("its experts have over {MAX_EXPERT_TENSORS} tensors in all"));
        }
        let suffix = match suffix.trim_start_matches(['.', '_']) {
            "" => "weight",
            "scale_inv" => "weight_scale_inv",
            other => other,
        };
        all.extend(
            (0..entry.shape[0])
                .map(|index| (format!("{layer}.experts.{index}.{matrix}_proj.{suffix}"), entry.part(index))),
        );
        stacked.insert(entry.name);
    }
    Ok((all, stacked))
}

/// Takes apart each tensor that is `whole`. `parts` is given its rows, and says what [`Fused::parts`] does.
fn split(views: &mut HashMap<String, View>, whole: &str, parts: impl Fn(usize) -> Vec<(String, usize)>) {
    let period_of = |view: &View| parts(view.shape[0]).iter().map(|(_, run)| run).sum::<usize>();
    let is_fused =
        |name: &String, view: &mut View| name.contains(whole) && view.shape[0].is_multiple_of(period_of(view));
    for (name, view) in Vec::from_iter(views.extract_if(is_fused)) {
        let (mut first, period) = (0, period_of(&view));
        for (part, run) in parts(view.shape[0]) {
            let mut own = View { order: RowOrder::Runs { first, run, period }, ..view.clone() };
            own.shape[0] = view.shape[0] / period * run;
            views.insert(name.replace(whole, &part), own);
            first += run;
        }
    }
}
