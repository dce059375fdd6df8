//! SPDY header blocks: one zlib stream for each direction, primed with the protocol's dictionary.

use std::collections::HashMap;
use std::sync::LazyLock;

use bytes::Buf;
use flate2::{Compress, Compression, Decompress, FlushCompress, FlushDecompress};

use crate::error::Result;
use crate::{ensure, error};

const MAX_BLOCK: usize = 16 << 10;

/// The dictionary that the SPDY/3 draft fixes: these words, each after its length, and then the tail.
const WORDS: &str = "options,head,post,put,delete,trace,accept,accept-charset,accept-encoding,accept-language,\
    accept-ranges,age,allow,authorization,cache-control,connection,content-base,content-encoding,content-language,\
    content-length,content-location,content-md5,content-range,content-type,date,etag,expect,expires,from,host,\
    if-match,if-modified-since,if-none-match,if-range,if-unmodified-since,last-modified,location,max-forwards,\
    pragma,proxy-authenticate,proxy-authorization,range,referer,retry-after,server,te,trailer,transfer-encoding,\
    upgrade,user-agent,vary,via,warning,www-authenticate,method,get,status,200 OK,version,HTTP/1.1,url,public,\
    set-cookie,keep-alive,origin";
const TAIL: &str = "100101201202205206300302303304305306307402405406407408409410411412413414415416417502504505\
    203 Non-Authoritative Information204 No Content301 Moved Permanently400 Bad Request401 Unauthorized\
    403 Forbidden404 Not Found500 Internal Server Error501 Not Implemented503 Service Unavailable\
    Jan Feb Mar Apr May Jun Jul Aug Sept Oct Nov Dec 00:00:00 Mon, Tue, Wed, Thu, Fri, Sat, Sun, GMT\
    chunked,text/html,image/png,image/jpg,image/gif,application/xml,application/xhtml+xml,text/plain,\
    text/javascript,publicprivatemax-age=gzip,deflate,sdchcharset=utf-8charset=iso-8859-1,utf-,*,enq=0.";

static DICTIONARY: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let words = WORDS.split(',').flat_map(|word| (word.len() as u32).to_be_bytes().into_iter().chain(word.bytes()));
    words.chain(TAIL.bytes()).collect()
});

pub struct Decoder(Decompress);

impl Decoder {
    pub fn new() -> Self {
        Self(Decompress::new(true))
    }

    pub fn decode(&mut self, compressed: &[u8]) -> Result<HashMap<String, String>> {
        let block = self.inflate(compressed)?;
        let mut rest = block.as_slice();
        let count = rest.try_get_u32()?;
        (0..count).map(|_| Ok((text(&mut rest)?.to_ascii_lowercase(), text(&mut rest)?))).collect()
    }

    fn inflate(&mut self, compressed: &[u8]) -> Result<Vec<u8>> {
        let (mut block, start) = (Vec::with_capacity(MAX_BLOCK), self.0.total_in());
        if let Err(cause) = self.0.decompress_vec(compressed, &mut block, FlushDecompress::Sync) {
            cause.needs_dictionary().ok_or(cause)?;
            self.0.set_dictionary(&DICTIONARY)?;
            let rest = compressed.get((self.0.total_in() - start) as usize..).unwrap_or_default();
            self.0.decompress_vec(rest, &mut block, FlushDecompress::Sync)?;
        }
        ensure!(block.len() < MAX_BLOCK, Invalid, "a header block is too large");
        Ok(block)
    }
}

fn text(rest: &mut &[u8]) -> Result<String> {
    let length = rest.try_get_u32()? as usize;
    let bytes = rest.split_off(..length).ok_or_else(|| error!(Invalid, "a header block is cut short"))?;
    Ok(String::from_utf8_lossy(bytes).into())
}

pub struct Encoder(Compress);

impl Encoder {
    pub fn new() -> Result<Self> {
        let mut stream = Compress::new(Compression::fast(), true);
        stream.set_dictionary(&DICTIONARY)?;
        Ok(Self(stream))
    }

    /// The only block that a server has to send.
    pub fn no_headers(&mut self) -> Result<Vec<u8>> {
        let mut block = Vec::with_capacity(64);
        self.0.compress_vec(&0u32.to_be_bytes(), &mut block, FlushCompress::Sync)?;
        Ok(block)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_dictionary_has_the_checksum_that_clients_announce() {
        let first = Encoder::new().unwrap().no_headers().unwrap();
        assert_eq!(first[2..6], [0xe3, 0xc6, 0xa7, 0xc2]);
        assert!(Decoder::new().decode(&first).unwrap().is_empty());
    }
}
