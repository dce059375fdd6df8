//! The one error type. Its text reads "operation object: cause"; its kind picks the gRPC code.

use std::fmt::{self, Display};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a caller can do about an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The request can never succeed as written.
    Invalid,
    NotFound,
    AlreadyExists,
    /// The object, or the machine, is not in a state that allows this.
    Precondition,
    Timeout,
    /// Something that the work depends on failed.
    Failed,
}

#[derive(Clone, Debug)]
pub struct Error {
    kind: Kind,
    message: String,
}

impl Error {
    pub fn new(kind: Kind, message: impl Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// Adds what to do next.
    pub fn with_remedy(self, remedy: impl Display) -> Self {
        Self::new(self.kind, format_args!("{self}; {remedy}"))
    }
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

/// `Error` does not implement `std::error::Error`, so that every type that does converts into it.
impl<E: std::error::Error> From<E> for Error {
    fn from(error: E) -> Self {
        let mut message = error.to_string();
        for cause in std::iter::successors(error.source(), |cause| cause.source()) {
            let text = cause.to_string();
            if !message.contains(&text) {
                message = format!("{message}: {text}");
            }
        }
        Self { kind: Kind::Failed, message }
    }
}

impl From<Error> for tonic::Status {
    fn from(error: Error) -> Self {
        let code = match error.kind {
            Kind::Invalid => tonic::Code::InvalidArgument,
            Kind::NotFound => tonic::Code::NotFound,
            Kind::AlreadyExists => tonic::Code::AlreadyExists,
            Kind::Precondition => tonic::Code::FailedPrecondition,
            Kind::Timeout => tonic::Code::DeadlineExceeded,
            Kind::Failed => tonic::Code::Unknown,
        };
        Self::new(code, error.message)
    }
}

/// Puts the operation and its object in front of a cause, keeping the kind.
pub trait Context<T> {
    fn context<D: Display>(self, operation: impl FnOnce() -> D) -> Result<T>;
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn context<D: Display>(self, operation: impl FnOnce() -> D) -> Result<T> {
        self.map_err(|cause| {
            let cause: Error = cause.into();
            Error::new(cause.kind, format_args!("{}: {cause}", operation()))
        })
    }
}

/// For `map_err` on a `bind`: says what to do if the port is taken.
pub fn if_port_taken(remedy: &str) -> impl FnOnce(std::io::Error) -> Error {
    move |cause| match cause.kind() {
        std::io::ErrorKind::AddrInUse => {
            Error::from(cause).with_remedy(format_args!("stop the program that `ss -lntp` shows there, or {remedy}"))
        }
        _ => cause.into(),
    }
}

/// `error!(Invalid, "format {arguments}")` makes an [`Error`] of that [`Kind`].
#[macro_export]
macro_rules! error {
    ($kind:ident, $($text:tt)*) => {
        $crate::error::Error::new($crate::error::Kind::$kind, format!($($text)*))
    };
}

/// Returns early with [`error!`].
#[macro_export]
macro_rules! bail {
    ($($error:tt)*) => {
        return Err($crate::error!($($error)*))
    };
}

/// Returns early with [`error!`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($error:tt)*) => {
        if !$condition {
            $crate::bail!($($error)*);
        }
    };
}
