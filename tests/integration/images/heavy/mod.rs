//! Tests that no kernel or cgroup version can affect. The slow guest leaves them out.

mod commands;
mod faults;
mod logins;
mod registries;
