//! Splits elements into byte planes, and joins them again.
//!
//! Plane `i` has byte `i` of every little-endian element, except that the sign bit is moved out of
//! the last plane, which then starts with the exponent.

use fearless_simd::prelude::*;
use fearless_simd::{i8x32, u8x32};

use crate::simd::{GROUP_LENGTH, InstructionSet, load_vector, store_vector, with_simd};

pub const MAX_PLANE_COUNT: usize = 4;

/// The size of an element in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ElementWidth {
    One = 1,
    Two = 2,
    Four = 3,
}

impl ElementWidth {
    pub fn plane_count(self) -> usize {
        1 << (self as usize - 1)
    }

    /// Returns the length of each plane of `total_bytes`, which is a whole number of groups.
    pub fn count_plane_bytes(self, total_bytes: usize) -> usize {
        total_bytes / self.plane_count() / GROUP_LENGTH * GROUP_LENGTH
    }
}

/// The inferred type of a block's elements.
#[derive(Clone, Copy)]
pub struct Layout {
    pub width: ElementWidth,
    /// For each plane, whether a code is likely to shrink it.
    pub is_plane_predictable: [bool; MAX_PLANE_COUNT],
}

/// Fills `planes` from `elements`, which is a whole number of groups. Planes after the `width`'s
/// count are ignored.
pub fn split_elements(
    instruction_set: InstructionSet,
    width: ElementWidth,
    elements: &[u8],
    planes: [&mut [u8]; MAX_PLANE_COUNT],
) {
    with_simd!(instruction_set, simd => match width {
        ElementWidth::One => {
            for (source, destination) in elements.iter().zip(planes[0].iter_mut()) {
                *destination = source.rotate_left(1);
            }
        }
        ElementWidth::Two => split_two_planes(simd, elements, planes),
        ElementWidth::Four => split_four_planes(simd, elements, planes),
    });
}

/// The inverse of `split_elements`.
pub fn join_elements(
    instruction_set: InstructionSet,
    width: ElementWidth,
    planes: [&[u8]; MAX_PLANE_COUNT],
    elements: &mut [u8],
) {
    with_simd!(instruction_set, simd => match width {
        ElementWidth::One => {
            for (source, destination) in planes[0].iter().zip(elements) {
                *destination = source.rotate_right(1);
            }
        }
        ElementWidth::Two => join_two_planes(simd, planes, elements),
        ElementWidth::Four => join_four_planes(simd, planes, elements),
    });
}

/// Turns the high two bytes of elements into the sign with the low 7 bits, and the 8 bits between.
#[inline(always)]
fn extract_exponents<S: Simd>(low_bytes: u8x32<S>, high_bytes: u8x32<S>) -> (u8x32<S>, u8x32<S>) {
    let carries = i8x32::from_bytes(low_bytes).simd_lt(0).to_vector().to_bytes();
    ((low_bytes & 0x7f) | (high_bytes & 0x80), high_bytes + high_bytes - carries)
}

/// The inverse of `extract_exponents`.
#[inline(always)]
fn insert_exponents<S: Simd>(mantissas: u8x32<S>, exponents: u8x32<S>) -> (u8x32<S>, u8x32<S>) {
    ((mantissas & 0x7f) | (exponents << 7), (mantissas & 0x80) | (exponents >> 1))
}

#[inline(always)]
fn split_two_planes<S: Simd>(simd: S, elements: &[u8], planes: [&mut [u8]; MAX_PLANE_COUNT]) {
    let [mantissa_plane, exponent_plane, ..] = planes;
    let destinations =
        mantissa_plane.as_chunks_mut().0.iter_mut().zip(exponent_plane.as_chunks_mut().0);
    let groups = elements.as_chunks::<{ 2 * GROUP_LENGTH }>().0;
    for (group, (mantissa_group, exponent_group)) in groups.iter().zip(destinations) {
        let (low_bytes, high_bytes) =
            load_vector(simd, group, 0).deinterleave(load_vector(simd, group, 1));
        let (mantissas, exponents) = extract_exponents(low_bytes, high_bytes);
        mantissas.store_array(mantissa_group);
        exponents.store_array(exponent_group);
    }
}

#[inline(always)]
fn join_two_planes<S: Simd>(simd: S, planes: [&[u8]; MAX_PLANE_COUNT], elements: &mut [u8]) {
    let sources = planes[0].as_chunks().0.iter().zip(planes[1].as_chunks().0);
    let groups = elements.as_chunks_mut::<{ 2 * GROUP_LENGTH }>().0;
    for (group, (mantissas, exponents)) in groups.iter_mut().zip(sources) {
        let (low_bytes, high_bytes) = insert_exponents(
            u8x32::load_array_ref(simd, mantissas),
            u8x32::load_array_ref(simd, exponents),
        );
        let (first_vector, second_vector) = low_bytes.interleave(high_bytes);
        store_vector(first_vector, group, 0);
        store_vector(second_vector, group, 1);
    }
}

#[inline(always)]
fn split_four_planes<S: Simd>(simd: S, elements: &[u8], mut planes: [&mut [u8]; MAX_PLANE_COUNT]) {
    let groups = elements.as_chunks::<{ 4 * GROUP_LENGTH }>().0;
    for (index, group) in groups.iter().enumerate() {
        let (first_even, first_odd) =
            load_vector(simd, group, 0).deinterleave(load_vector(simd, group, 1));
        let (second_even, second_odd) =
            load_vector(simd, group, 2).deinterleave(load_vector(simd, group, 3));
        let (bytes_0, bytes_2) = first_even.deinterleave(second_even);
        let (bytes_1, bytes_3) = first_odd.deinterleave(second_odd);
        let (mantissas, exponents) = extract_exponents(bytes_2, bytes_3);
        for (plane, bytes) in planes.iter_mut().zip([bytes_0, bytes_1, mantissas, exponents]) {
            store_vector(bytes, plane, index);
        }
    }
}

#[inline(always)]
fn join_four_planes<S: Simd>(simd: S, planes: [&[u8]; MAX_PLANE_COUNT], elements: &mut [u8]) {
    let groups = elements.as_chunks_mut::<{ 4 * GROUP_LENGTH }>().0;
    for (index, group) in groups.iter_mut().enumerate() {
        let (bytes_2, bytes_3) = insert_exponents(
            load_vector(simd, planes[2], index),
            load_vector(simd, planes[3], index),
        );
        let (first_even, second_even) = load_vector(simd, planes[0], index).interleave(bytes_2);
        let (first_odd, second_odd) = load_vector(simd, planes[1], index).interleave(bytes_3);
        let (vector_0, vector_1) = first_even.interleave(first_odd);
        let (vector_2, vector_3) = second_even.interleave(second_odd);
        for (vector_index, &vector) in [vector_0, vector_1, vector_2, vector_3].iter().enumerate() {
            store_vector(vector, group, vector_index);
        }
    }
}
