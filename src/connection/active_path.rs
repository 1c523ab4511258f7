//! The path in use, which the fast path calls through its concrete type.

#![allow(unsafe_code)]

use std::any::Any;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr;

use crate::transport::Path;

/// A `Box<Dynamic>` that records whether its concrete type is `Specialized`.
pub(super) struct ActivePath<Dynamic: ?Sized, Specialized> {
    path: Box<Dynamic>,
    is_specialized: bool,
    specialized_type: PhantomData<Specialized>,
}

impl<Dynamic: Path + ?Sized, Specialized: Any> ActivePath<Dynamic, Specialized> {
    pub(super) fn new(path: Box<Dynamic>) -> Self {
        let is_specialized =
            path.as_any().is_some_and(|any| any.is::<Specialized>() && ptr::addr_eq(any, &*path));
        Self { path, is_specialized, specialized_type: PhantomData }
    }

    pub(super) fn into_box(self) -> Box<Dynamic> {
        self.path
    }
}

/// Returns the path if there is one, and it is a `Specialized`.
#[inline(always)]
pub(super) fn get_specialized_path<Dynamic: ?Sized, Specialized>(
    active_path: &mut Option<ActivePath<Dynamic, Specialized>>,
) -> Option<&mut Specialized> {
    let active_path = active_path.as_mut().filter(|active_path| active_path.is_specialized)?;
    // SAFETY: `new` found a `Specialized` at this address, and the box has not been replaced since.
    Some(unsafe { &mut *ptr::from_mut(&mut *active_path.path).cast() })
}

impl<Dynamic: ?Sized, Specialized> Deref for ActivePath<Dynamic, Specialized> {
    type Target = Dynamic;

    fn deref(&self) -> &Dynamic {
        &self.path
    }
}

impl<Dynamic: ?Sized, Specialized> DerefMut for ActivePath<Dynamic, Specialized> {
    fn deref_mut(&mut self) -> &mut Dynamic {
        &mut self.path
    }
}
