"""The folder in which a job saves itself, and from which its next start goes on. It knows no host."""
