package ssh

import (
	"context"
	"crypto/rand"
	"fmt"
	"net"
	"net/netip"
	"strconv"

	"golang.org/x/crypto/ssh"
)

// announcement is the datagram by which a server tells a client its address.
type announcement struct {
	Host      string
	Format    string
	Signature []byte
}

// maxAnnouncement leaves room for the signature of the largest RSA key.
const maxAnnouncement = 4096

// signedText includes the sender's address. A login alone would not prove that, since a stranger could relay it.
func signedText(host string, from netip.Addr) []byte {
	return fmt.Appendf(nil, "exa-mpi announces %s at %s", host, from.Unmap())
}

// Announce tells the pod at address that the server called host listens in this one. The datagram may be lost.
func (c Config) Announce(ctx context.Context, host, address string) error {
	key, err := c.key()
	if err != nil {
		return err
	}
	conn, err := new(net.Dialer).DialContext(ctx, "udp", net.JoinHostPort(address, strconv.Itoa(c.Port)))
	if err != nil {
		return err
	}
	defer conn.Close()
	signature, err := key.signer.Sign(rand.Reader, signedText(host, conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr()))
	if err == nil {
		_, err = conn.Write(ssh.Marshal(announcement{host, signature.Format, signature.Blob}))
	}
	return err
}

// ListenForAnnouncements calls found, until ctx ends, for each announcement that was made with the job's key.
func (c Config) ListenForAnnouncements(ctx context.Context, address string, found func(host, address string)) error {
	key, err := c.key()
	if err != nil {
		return err
	}
	conn, err := net.ListenUDP("udp", &net.UDPAddr{IP: net.ParseIP(address), Port: c.Port})
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, func() { conn.Close() })
	go func() {
		for datagram := make([]byte, maxAnnouncement); ; {
			size, sender, err := conn.ReadFromUDPAddrPort(datagram)
			if err != nil {
				return
			}
			var got announcement
			if ssh.Unmarshal(datagram[:size], &got) != nil {
				continue
			}
			if key.signer.PublicKey().Verify(signedText(got.Host, sender.Addr()), &ssh.Signature{Format: got.Format, Blob: got.Signature}) == nil {
				found(got.Host, sender.Addr().Unmap().String())
			}
		}
	}()
	return nil
}
