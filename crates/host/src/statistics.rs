//! Summaries of timing samples.

/// Returns the middle sample, or the greater of the two middle ones. Panics if there is none.
pub fn compute_median(samples: impl IntoIterator<Item = f64>) -> f64 {
    let mut samples = Vec::from_iter(samples);
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
