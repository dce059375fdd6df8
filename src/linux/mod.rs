//! Safe wrappers over the kernel. All of hull's `unsafe` lives here.
#![allow(unsafe_code)]

pub mod confined;
pub mod files;
pub mod heap;
pub mod netns;
pub mod writeback;
