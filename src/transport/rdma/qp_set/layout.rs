//! How many QPs and rails a path has, as far as that is known at compile time.
//!
//! The data path is written once, over any number of them. With [`SingleQp`] every count and index is
//! a constant, so its loops, its divisions and its striping compile to nothing.

/// What is known at compile time about a [`QpSet`](super::QpSet).
pub trait QpLayout: Send + 'static {
    /// Whether there is one QP, and so one rail.
    const IS_SINGLE_QP: bool;

    /// Returns `item_count`, a number of QPs or rails, as a constant if it is one.
    #[inline(always)]
    fn fold_count(item_count: usize) -> usize {
        if Self::IS_SINGLE_QP { 1 } else { item_count }
    }

    /// Returns `index`, of a QP or a rail, as a constant if it is one.
    #[inline(always)]
    fn fold_index(index: usize) -> usize {
        if Self::IS_SINGLE_QP { 0 } else { index }
    }
}

/// One QP on one rail, which is NCCL's default.
pub enum SingleQp {}

/// Any number of QPs and rails.
pub enum AnyQps {}

impl QpLayout for SingleQp {
    const IS_SINGLE_QP: bool = true;
}

impl QpLayout for AnyQps {
    const IS_SINGLE_QP: bool = false;
}
