//! The types generated from `proto/`. Any layer may use them.
#![allow(clippy::all)]

use std::fmt;
use std::path::Path;

pub use runtime::v1;

use crate::error;
use crate::error::Error;

/// What a gRPC method returns.
pub type Answer<T> = Result<tonic::Response<T>, tonic::Status>;

/// Modules mirror the protobuf packages, because generated code refers across them by path.
pub mod runtime {
    pub mod v1 {
        tonic::include_proto!("runtime.v1");
    }
}

pub mod hull {
    pub mod control {
        pub mod v1 {
            tonic::include_proto!("hull.control.v1");
        }
    }
    pub mod record {
        pub mod v1 {
            tonic::include_proto!("hull.record.v1");
        }
    }
    pub mod shim {
        pub mod v1 {
            tonic::include_proto!("hull.shim.v1");
        }
    }
    pub mod images {
        pub mod v1 {
            tonic::include_proto!("hull.images.v1");
        }
    }
}

impl v1::Mount {
    pub fn bind(host: &Path, container: &str, readonly: bool) -> Self {
        Self { host_path: host.display().to_string(), container_path: container.into(), readonly, ..Default::default() }
    }
}

/// A port as CRI's requests give it.
pub fn port(number: i32) -> Result<u16, Error> {
    u16::try_from(number).ok().filter(|port| *port != 0).ok_or_else(|| error!(Invalid, "{number} is not a port"))
}

impl fmt::Debug for v1::AuthConfig {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("AuthConfig").field("server_address", &self.server_address).finish_non_exhaustive()
    }
}

impl fmt::Debug for v1::KeyValue {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("KeyValue").field("key", &self.key).finish_non_exhaustive()
    }
}
